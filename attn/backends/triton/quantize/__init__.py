"""Makes the 8-bit operands of a call with `precision=`."""

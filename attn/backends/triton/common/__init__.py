"""What the Triton backends share, each thing written once.

On the host:

    availability  whether Triton can serve a machine; the one module here that is cheap to import
    arguments     a Problem as the records that kernels receive
    launch        tile settings, and the launch itself
    hopper        the decorator of kernels, which steers round a fault of ptxas
    amd           AMD's families of GPUs, and which calls get their larger tiles

In kernels:

    schedule      which tile and head a program takes
    sequence      where a sequence's queries and keys lie
    bad_tables    the kernel that makes NaN the rows of tables that disagree with the tensors
    visibility    which keys a query sees, and so which tiles to visit
    rows          loading and storing rows of Q, the output and the gradients
    keys          loading K and V, through pages if there are any
    codes         dequantizing them
    scores        scale, softcap, bias, ALiBi and masking
    softmax       the online softmax, sinks, and probabilities from a saved LSE
    dropout       the rule of `attn.core.dropout`
    numerics      matrix products, conversions and tanh

`queries` and `keys` are positions counted from the start of a sequence; `rows` and `columns` count from the start
of the tensors. A function that takes both `queries` and `keys` broadcasts one against the other, so it serves a
tile either way up, and a tile whose rows belong to several heads.
"""

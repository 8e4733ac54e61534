"""`xformers.ops.fmha.attn_bias`. The classes are those of `attn.bias`."""

from attn.bias import *  # noqa: F403
from attn.bias import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo

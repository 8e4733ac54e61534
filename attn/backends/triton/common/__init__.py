"""What the Triton backends share, each thing written once.

On the host:

    availability  whether Triton can serve a machine; the one module here that is cheap to import
    arguments     a Problem as the records that kernels receive
    hidden        numbers that cause no recompiling
    score_mod     a user's score function as Triton functions
    launch        tile settings, and the launch itself
    hopper        the decorator of kernels, which steers round a fault of ptxas
    amd           AMD's families of GPUs, and which calls get their larger tiles

In kernels:

    schedule      which tile and head a program takes
    sequence      where a sequence's queries and keys lie
    bad_tables    the kernel that makes NaN the rows of tables that disagree with the tensors
    visibility    which keys a query sees under the band
    blocks        and under a mask that is held by blocks
    tile_lists    the kernels that list the tiles which such a mask, or a bool tensor, leaves
    walk          which tiles to visit, from the band and those lists
    rows          loading and storing rows of Q, the output and the gradients
    keys          loading K and V, through pages if there are any
    codes         dequantizing them
    scores        scale, softcap, bias, ALiBi, the score function and masking
    softmax       the online softmax, sinks, and probabilities from a saved LSE
    dropout       the rule of `attn.core.dropout`
    numerics      matrix products, conversions and tanh

`queries` and `keys` are positions counted from the start of a sequence; `rows` and `columns` count from the start
of the tensors. A function that takes both `queries` and `keys` broadcasts one against the other, so it serves a
tile either way up, and a tile whose rows belong to several heads.
"""

from attn.core.memo import Memo


def test_a_memo_is_bounded_and_keeps_the_newest():
    memo = Memo(3)
    for key in range(10):
        assert memo.remember(key, -key) == memo.get(key) == -key
        assert len(memo) <= 3

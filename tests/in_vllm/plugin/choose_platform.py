"""vLLM calls this while it is half imported, so it imports nothing."""


def choose():
    return "cpu_platform.Platform"

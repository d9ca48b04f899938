"""The entry point that vLLM finds through plain_cpu-0.dist-info."""


def register() -> str:
    return "plain_cpu_platform.PlainCpu"

"""A real engine with two models, and room for one."""

from pathlib import Path

from harness.engine import MODEL, Engine

MODELS = (MODEL, f"{MODEL}-q4")


class SwappingEngine(Engine):
    def __init__(self, kind: str, folder: Path) -> None:
        super().__init__(kind, folder, SWAP=1)

    def wait_until_ready(self) -> None:
        def lists_both() -> bool:
            listed = self.get("/v1/models")["data"] or []
            return {entry["id"].removesuffix(":latest") for entry in listed} >= set(MODELS)

        self.wait_until(lists_both)

    def loads(self) -> int:
        """By Ollama's own log."""
        return self.log().count('msg="loaded runners"')

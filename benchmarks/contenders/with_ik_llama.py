"""ik_llama.cpp, through its `llama-batched-bench`, since it has no Python binding.

That program makes up its own tokens and samples none, which can only favour it.
"""

from __future__ import annotations

import subprocess

from benchmarks.contenders.serving import serve


class IkLlama:
    def __init__(self, model: str, threads: int, program: str, flags: str) -> None:
        self._program = program
        self._command = [program, "-m", model, "-t", str(threads), *flags.split()]

    def version(self) -> str:
        return _output([self._program, "--version"]).partition("\n")[0]

    def time(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        # The prompt's own pass gives the first token.
        prompt_tokens, steps, requests = shape = len(prompts[0]), new_tokens - 1, len(prompts)
        context = requests * (prompt_tokens + new_tokens)
        sizes = {"-c": context, "-npp": prompt_tokens, "-ntg": steps, "-npl": requests}
        output = _output([*self._command, *(str(word) for size in sizes.items() for word in size)])
        for line in output.splitlines():
            # PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | ...
            cells = [cell.strip() for cell in line.strip("| ").split("|")]
            if cells[:3] == list(map(str, shape)):
                return float(cells[4]), float(cells[4]) + float(cells[6])
        raise SystemExit(f"{output}\nik_llama.cpp printed no row for {shape}.")


def _output(command: list[str]) -> str:
    merged = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return merged.stdout


if __name__ == "__main__":
    serve(IkLlama)

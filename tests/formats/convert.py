"""Runs llama.cpp's converter on several folders in one process, since its imports are slow.

Takes llama.cpp's folder, a JSON list of the converter's command lines, and perhaps `tiny`. The tiny
checkpoints' tokenizers are none that it knows, so it is then told what they are.
"""

import json
import runpy
import sys

source = sys.argv[1]
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion import base, bert, gemma, glm, phi  # noqa: E402

if sys.argv[3:] == ["tiny"]:
    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for family in (
        *(bert.BertModel, bert.RobertaModel, bert.XLMRobertaModel),
        *(gemma.Gemma2Model, gemma.Gemma4Model, glm.Glm4MoeModel, phi.Phi3MiniModel),
    ):
        family.set_vocab = base.TextModel._set_vocab_gpt2

for arguments in json.loads(sys.argv[2]):
    sys.argv = ["convert", *arguments]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")

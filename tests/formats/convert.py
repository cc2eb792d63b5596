"""Runs llama.cpp's converter on several folders in one process, since its imports are slow.

Takes llama.cpp's folder, a JSON list of the converter's command lines, and perhaps `tiny`. The tiny
checkpoints' tokenizers are none that it knows, so it is then told what they are.
"""

import json
import runpy
import sys

source = sys.argv[1]
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion import base, bert, ernie, gemma, glm, gptneox, hunyuan, nemotron, phi  # noqa: E402


def with_rotary_pct(self, write=gptneox.GPTNeoXModel.set_gguf_parameters):
    """The converter reads this key through transformers, which has since renamed it."""
    self.hparams["rotary_pct"] = self.rope_parameters["partial_rotary_factor"]
    write(self)


gptneox.GPTNeoXModel.set_gguf_parameters = with_rotary_pct
if sys.argv[3:] == ["tiny"]:
    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for family in (
        *(bert.BertModel, bert.RobertaModel, bert.XLMRobertaModel),
        *(gemma.Gemma2Model, gemma.Gemma4Model, glm.Glm4MoeModel, phi.Phi3MiniModel),
        *(ernie.Ernie4_5Model, gemma.GemmaModel, glm.Glm4Model, hunyuan.HunYuanModel),
        nemotron.NemotronModel,
    ):
        family.set_vocab = base.TextModel._set_vocab_gpt2

for arguments in json.loads(sys.argv[2]):
    sys.argv = ["convert", *arguments]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")

from torch.nn import functional

from bedplate.plugin import Ops


class SlateOps(Ops):
    def rms_norm(self, x, weight, eps):
        runs = x.unflatten(1, (-1, *weight.spec.shape))
        return functional.rms_norm(runs, weight.spec.shape, weight.data, eps).flatten(1)

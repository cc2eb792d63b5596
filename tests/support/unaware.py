from bedplate.plugin import Manifest, hookimpl


class Unaware:
    """A runner that declares no later feature, and so turns off cache groups and snapshots."""

    manifest = Manifest(contract=1, name="unaware")

    @hookimpl(wrapper=True)
    def bedplate_wrap_graph(self):
        return (yield)

"""The Xlite runner, and in `npu` the device that it runs on."""

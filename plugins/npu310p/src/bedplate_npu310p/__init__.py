"""The Ascend 310P as a Bedplate device."""

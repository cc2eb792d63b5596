"""Intel Gaudi as a Bedplate device."""

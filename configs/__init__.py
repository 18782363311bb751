"""Makes the shipped configs part of the wheel, as `uniperceiver.shipped_configs`."""

"""The whole product, with real libvirt daemons, emulated guests and containers on three hosts."""

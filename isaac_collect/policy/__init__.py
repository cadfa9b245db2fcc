"""Networks, memory and export."""

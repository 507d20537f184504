"""The self-contained HTML market simulator."""

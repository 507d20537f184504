"""`analyze`: compare GP_UA with context-free baselines, and decide whether context matters."""

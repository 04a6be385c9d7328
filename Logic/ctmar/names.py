"""How the methods are spelt in captions and node names."""

TITLES = {"graphmar": "GraphMAR", "marmamba": "MARMamba", "nmar": "NMAR", "li": "LI"}

"""How the methods are spelt in captions and node names."""

TITLES = {"graphmar": "GraphMAR", "marmamba": "MARMamba", "nmar": "NMAR", "li": "LI"}

_ARCHITECTURES = {
    **{"unet": "U-Net", "fbpconvnet": "FBPConvNet", "frednet": "FredNet", "proct": "ProCT", "dudonet": "DuDoNet"},
    **{"marmamba": "MARMamba", "marvit": "MARViT", "marpvt": "MARPVT", "marformer": "MARformer"},
}


def network_title(architecture: str, has_graphmoe: bool) -> str:
    title = _ARCHITECTURES.get(architecture, architecture)
    if not has_graphmoe:
        return title
    return TITLES["graphmar"] if architecture == "unet" else f"{title}+GraphMoE"

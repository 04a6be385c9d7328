"""The layers of an MS-Mamba block, apart from its scan."""

"""Pictures of meshes, drawn without a graphics card."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation


def render(meshes, turn=0.0, tilt=0.0, size=(600, 600), centre=None, width_mm=None, background=(0, 0, 0)):
    """`meshes` maps segments to meshes in LPS. The view is from the front, turned and tilted by degrees."""
    view = Rotation.from_euler("zx", (turn, tilt), degrees=True)
    everything = np.vstack([mesh.vertices for mesh in meshes.values()])
    centre = (everything.min(axis=0) + everything.max(axis=0)) / 2 if centre is None else centre
    width_mm = width_mm or 2.1 * (np.abs(view.apply(everything - centre)[:, ::2]).max(axis=0) / size).max() * size[0]
    triangles, colours = [], []
    for segment, mesh in meshes.items():
        corners = view.apply(mesh.vertices - centre)[mesh.faces]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
        facing = normals[:, 1] < 0
        light = 0.2 + 0.8 * (normals[facing] @ (-0.35, -0.8, 0.49)).clip(0)
        triangles.append(corners[facing])
        colours.append(255 * light[:, None] * segment.colour)
    triangles, colours = np.vstack(triangles), np.vstack(colours).astype(int)
    fine = 3 * np.array(size)
    points = triangles[..., ::2] * (1, -1) * fine[0] / width_mm + fine / 2
    picture = Image.new("RGB", tuple(fine), background)
    pen, order = ImageDraw.Draw(picture), np.argsort(-triangles[..., 1].mean(axis=1))
    for outline, colour in zip(points[order].reshape(-1, 6).tolist(), colours[order].tolist()):
        pen.polygon(outline, tuple(colour))
    return picture.resize(size, Image.Resampling.LANCZOS)

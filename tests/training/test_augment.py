import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from neurodnn.data.split import Data, array_split
from neurodnn.errors import NeuroDNNError
from neurodnn.training.augment import augment
from neurodnn.training.loop import fit
from neurodnn.training.settings import Augmentation, Training


def places(**choices):
    """Where a dot 8 pixels right of the centre of an oblong image goes in each of 200 draws, as x + iy."""
    x = torch.zeros(200, 1, 25, 41)
    x[:, :, 12, 28] = 1
    images = augment(x, Augmentation(**choices))[:, 0]
    plane = torch.arange(-20, 21) + 1j * torch.arange(-12, 13)[:, None]
    return (images * plane).sum((1, 2)) / images.sum((1, 2))


def ends(values):
    return [values.min().item(), values.max().item()]


def test_flip_mirrors_about_half_of_the_images():
    found = places(flip=True).tolist()
    assert set(found) == {8, -8}
    assert 70 < found.count(8) < 130


def test_crop_shifts_by_every_whole_offset():
    assert set(places(crop=1).tolist()) == {8 + x + 1j * y for x in (-1, 0, 1) for y in (-1, 0, 1)}


def test_rotation_keeps_the_distance_from_the_centre():
    found = places(rotate=40)
    assert ends(found.abs()) == pytest.approx([8, 8], abs=0.15)
    assert ends(found.angle().rad2deg()) == pytest.approx([-40, 40], abs=2)


def test_zoom_keeps_the_direction_from_the_centre():
    found = places(zoom=0.25)
    assert ends(found.abs()) == pytest.approx([6, 10], abs=0.3)
    assert found.imag.abs().max() < 1e-3


def test_distortion_moves_parts_of_an_image_differently_within_its_limit():
    ramp = torch.arange(40.0).expand(50, 1, 40, 40)
    shifts = (augment(ramp, Augmentation(distort=2)) - ramp)[..., 3:-3, 3:-3]
    assert 1.5 < shifts.abs().max() <= 2.001
    assert shifts.flatten(1).std(1).min() > 0.2


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 6)] * 4), st.integers(0, 7), st.floats(0, 360), st.floats(0, 0.9), st.floats(0, 5))
def test_any_augmentation_keeps_shape_and_range_and_leaves_its_input(shape, crop, rotate, zoom, distort):
    x = torch.ones(shape)
    changed = augment(x, Augmentation(flip=True, crop=crop, rotate=rotate, zoom=zoom, distort=distort))
    assert changed.shape == shape
    assert 0 <= changed.min() <= changed.max() <= 1 + 1e-5
    assert x.eq(1).all()


def test_training_with_crops_makes_a_model_tolerate_shifts(mlp, digits):
    x, y = digits.train
    shifted = torch.tensor(np.roll(x, 1, axis=3))
    plain, cropped = (
        fit(mlp(width=64), digits, Training(epochs=20, learning_rate=0.02, augment=Augmentation(crop=crop))).model
        for crop in (0, 1)
    )
    assert (cropped(shifted).argmax(1).numpy() == y).mean() > (plain(shifted).argmax(1).numpy() == y).mean() + 0.15


def test_only_images_are_augmented(mlp):
    with pytest.raises(NeuroDNNError, match="needs images"):
        fit(mlp(), Data(array_split(np.zeros((9, 64)), np.arange(9))), Training(augment=Augmentation(flip=True)))

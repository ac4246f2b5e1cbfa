"""What the recorded cases do not show of the vendors' operators."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import poolsmith as ps

NAN, LOWEST = math.nan, float(np.finfo(np.float32).min)


def image(*rows, dtype="float32"):
    return np.array([[rows]], dtype)


def noise(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("layout", ["WHCN", "CWHN"])
def test_timvx_gradient_sums_overlapping_windows(layout, engine):
    x = torch.tensor(noise(2, 3, 7, 9), requires_grad=True)
    y = F.max_pool2d(x, (2, 3), (1, 2))
    dy = torch.tensor(noise(*y.shape))
    y.backward(dy)
    order = (0, 2, 3, 1) if layout == "CWHN" else (0, 1, 2, 3)
    op = ps.operator("timvx", "MaxpoolGrad", ksize=[3, 2], stride=[2, 1], layout=layout)
    got = engine(op)(x.detach().permute(order), dy.permute(order))
    assert torch.equal(got, x.grad.permute(order))


def test_timvx_gradient_survives_an_infinite_first_output(engine):
    op = ps.parse("timvx.MaxpoolGrad(ksize=[2, 1], stride=[1, 1])")
    assert engine(op)(image([1, math.inf, NAN, 2]), image([1, 2, 4])).tolist() == [[[[0, 3, 0, 4]]]]


def test_timvx_indices_and_cropped_unpooling(engine):
    x = image([1, 9, 2], [3, 4, 5], [7, 8, 6])
    window = {"ksize": [2, 2], "stride": [2, 2]}
    values, at = engine(ps.operator("timvx", "MaxpoolWithArgmax", **window, padding="SAME"))(x)
    assert (at.dtype, at.ravel().tolist()) == (np.uint8, [1, 2, 1, 0])
    restored = engine(ps.operator("timvx", "MaxUnpool2d", **window, output_size=[3, 2]))(values, at)
    assert restored.tolist() == [[[[0, 9, 0], [0, 0, 5]]]]
    _, at = engine(ps.operator("timvx", "MaxpoolWithArgmax2", **window))(np.concatenate([x, x]))
    assert (at.dtype, at.ravel().tolist()) == (np.int32, [1, 10])


def test_timvx_plain_pools(engine):
    x = np.array([[[3, 6, 9, 12, 15]]], np.float32)

    def pooled(**attributes):
        return engine(ps.operator("timvx", "Pool1d", **attributes))(x).ravel().tolist()

    assert pooled(type="AVG", ksize=3, stride=2, pad=[1, 1]) == [3, 9, 9]
    assert pooled(type="AVG_ANDROID", ksize=3, stride=2, padding="SAME") == [4.5, 9, 13.5]
    assert pooled(type="AVG", input_size=5) == [9]
    assert pooled(type="MAX", input_size=5, output_size=3) == [9, 12, 15]
    assert len(pooled(type="MAX", ksize=1, stride=3, padding="SAME", round_type="CEILING")) == 3


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_cvitek_mask_marks_the_first_maximum_and_unpools(dtype, engine):
    x = image([1, 5, -7], [5, 5, -3], [2, 2, -128], dtype=dtype)
    mask = engine(ps.parse("cvitek.PoolMask(2)"))(x)
    assert mask.dtype == dtype
    assert mask.tolist() == [[[[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]]]]
    pooled = engine(ps.parse("cvitek.PoolMax2D(2, 2, 2, 2, padding_b=1, padding_r=1)"))(x)
    restored = engine(ps.parse("cvitek.UnPooling(2, 3, 3)"))(pooled, mask)
    assert restored.tolist() == [[[[0, 5, 0], [0, 0, -3], [2, 0, -128]]]]


def test_cvitek_unpooling_gives_zero_beside_an_infinity(engine):
    got = engine(ps.parse("cvitek.UnPooling(2, 1, 2)"))(image([math.inf]), image([0, 1], [0, 0]))
    assert got.tolist() == [[[[0, math.inf]]]]


def test_paddle_divides_by_zero_only_on_the_edge_of_its_padding(engine):
    op = ps.parse("paddle.pool2d('avg', 1, paddings=[0, 0, 1, 3], exclusive=False)")
    np.testing.assert_array_equal(engine(op)(image([4])), image([0, 4, 0, NAN, 0]))


def test_acl_layers_agree_but_for_nan_in_a_maximum(engine):
    x = noise(2, 1, 6, 7, 3).astype(np.float16)
    x[0, 0, 2, 2] = NAN
    for kind in ("MAX", "AVG", "L2"):
        flat = ps.operator("acl", "PoolingLayer", kind, [3, 2], [2, 1], [1, 0, 0, 1])
        deep = ps.operator("acl", "Pooling3dLayer", kind, [3, 2, 1], [2, 1, 1], [1, 0, 0, 1, 0, 0])
        got, skipping = engine(flat)(x[:, 0]), engine(deep)(x)[:, 0]
        np.testing.assert_array_equal(got, np.where(np.isnan(got), got, skipping), strict=True)
        assert (np.isnan(got).any(), np.isnan(skipping).any()) == (True, kind != "MAX")


def test_acl_sums_float16_in_a_wider_type(engine):
    x = np.full((1, 16, 16, 16, 1), 300, np.float16)
    for kind in ("AVG", "L2"):
        assert engine(ps.operator("acl", "Pooling3dLayer", kind, is_global_pooling=True))(x) == 300


def test_rknpu_gives_shapes_but_no_unconfirmed_values(engine):
    padded = ps.parse("rknpu.POOL(pool_type='POOLING_AVG', ksize=[3, 2], pad=[1, 1, 0, 0])")
    assert padded.output_shape((1, 1, 4, 5)) == (1, 1, 3, 5)
    with pytest.raises(ps.PoolingError, match=r"divisor .* is unconfirmed"):
        engine(padded)(noise(1, 1, 4, 5))
    plain = ps.parse("rknpu.POOL(pool_type='POOLING_AVG', ksize=[2, 1])")
    assert engine(plain)(image([1, 2])).item() == 1.5
    with pytest.raises(ps.PoolingError, match="integer rounding is unconfirmed"):
        engine(plain)(image([1, 2], dtype="int8"))


def test_tensorflow_spellings(engine):
    x = noise(1, 5, 6, 2)
    want = ps.max_pool(x, 3, 2, [(1, 0), (2, 1)], layout="NHWC")
    pads = [[0, 0], [1, 0], [2, 1], [0, 0]]
    for ksize in (3, [3], [3, 3], [1, 3, 3, 1]):
        op = ps.operator("tensorflow", "max_pool", ksize, 2, pads)
        np.testing.assert_array_equal(engine(op)(x), want)


@pytest.mark.parametrize(
    ("padding_mode", "lengths"), [("default", (4, 1)), ("same", (4, 1)), ("valid", (3, 1))]
)
def test_miopen_padding_modes_change_only_the_size(padding_mode, lengths, engine):
    op = ps.operator("miopen", "Pooling", "average_inclusive", 3, [1, 0], 2, padding_mode)
    got = engine(op)(np.ones((1, 1, 7, 2), np.float32))
    assert got.shape[2:] == lengths
    np.testing.assert_allclose(got[0, 0, :2, 0], [4 / 9, 6 / 9], rtol=1e-6)


def test_miopen_max_starts_from_the_lowest_finite_value(engine):
    op = ps.parse("miopen.Pooling('max', [1, 2], [0, 2], [1, 2])")
    got = engine(op)(image([NAN, 1, -math.inf, NAN]))
    assert got.ravel().tolist() == [LOWEST, 1, LOWEST, LOWEST]


@pytest.mark.parametrize("index_type", ["uint8", "uint16", "uint32", "uint64"])
def test_miopen_indices_and_backward(index_type, engine):
    x = image([1, 2, 3], [4, 9, 5], [8, 7, 6])
    for mode, places in ((None, [8, 6, 2, 0]), ("image", [4, 4, 4, 4])):
        op = ps.operator("miopen", "Pooling", "max", 3, 1, 2, "default", index_type, mode)
        y, at = engine(op)(x, return_indices=True)
        assert (at.dtype, at.ravel().tolist()) == (index_type, places)
        assert (
            op.backward(np.ones_like(y), x, indices=at).ravel().tolist() == [0] * 4 + [4] + [0] * 4
        )


def test_miopen_in_three_dimensions_and_channels_last(engine):
    x = torch.tensor(noise(2, 3, 4, 5, 6))
    want = F.max_pool3d(x, (2, 3, 2), 2, (0, 1, 1), return_indices=True)
    op = ps.operator("miopen", "Pooling", "max", [2, 3, 2], [0, 1, 1], [2, 2, 2], layout="NDHWC")
    for got, expected in zip(engine(op)(x.movedim(1, -1), return_indices=True), want, strict=True):
        np.testing.assert_array_equal(got.movedim(-1, 1), expected)


def test_miopen_reserves_the_largest_index():
    op = ps.parse("miopen.Pooling('max', 1, index_mode='image')")
    assert op(noise(1, 1, 2, 127), return_indices=True)[1].max() == 253
    assert op(noise(1, 1, 15, 17)).shape == (1, 1, 15, 17)
    with pytest.raises(ps.PoolingError, match="too narrow for a plane of 255 cells"):
        op(noise(1, 1, 15, 17), return_indices=True)


def test_miopen_workspace():
    def size(shape, alignment=1, **attributes):
        op = ps.operator("miopen", "Pooling", lens=2, strides=2, **attributes)
        found = op.workspace_size(shape, "float16", alignment)
        return found, found.sufficient

    assert size((1, 3, 8, 8), mode="max", index_type="uint32") == (192, 192)
    assert size((1, 3, 8, 8), 256, mode="average") == (0, 0)
    assert size((1, 8, 8, 3), mode="max", layout="NHWC") == (48 + 192 + 96, 48 + 384 + 96)
    assert size((1, 8, 8, 3), 256, mode="max", layout="NHWC") == (256 + 256 + 96, 256 + 512 + 96)
    with pytest.raises(ps.PoolingError, match="no workspace"):
        ps.parse("max_pool(2)").workspace_size((4, 4))

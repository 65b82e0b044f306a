import pytest

from layers import assert_matches, layer_vector, layer_vector_names, relative_error


@pytest.mark.parametrize("name", layer_vector_names())
def test_golden_vector(name, device):
    vector = layer_vector(name)
    layer = vector.stored.layer(device)
    expected = vector.stored.weight
    assert (layer.out_features, layer.in_features) == expected.shape
    assert relative_error(layer.dequantize(expected.dtype), expected) <= vector.weight_tolerance
    assert_matches(layer(vector.x.to(device)), vector.y)
    if device == "cpu":
        assert_matches(layer(vector.x.float()), vector.y)

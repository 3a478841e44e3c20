from ck_moe_weights import convert, panels, revert, verify
from ck_moe_weights.folder import read_marker
from tests.weights.checkpoints import contents, same_bytes, tensors_of


def round_trip(source, pack=False):
    """Check a conversion as safetensors reads it, and its way back. Gives what each changed tensor stands for."""
    converted, back = source.with_name(f"converted-{pack}"), source.with_name(f"back-{pack}")
    before = contents(source)
    report = convert(source, converted, pack)
    marker, plain, stored = read_marker(converted), tensors_of(source), tensors_of(converted)
    matrices = {name: matrix for name in stored if (matrix := marker.classify(name, stored[name].shape))}
    for name, tensor in stored.items():
        assert same_bytes(tensor, panels.store(matrices[name], plain[name]) if name in matrices else plain[name]), name
    assert marker.packed == pack
    verify(converted, source)
    revert(converted, back)
    assert contents(source) == before
    assert contents(back) == {name: data for name, data in before.items() if name not in report.left_out}
    return matrices

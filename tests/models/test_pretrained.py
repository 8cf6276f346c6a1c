import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_image

import fedweave as fw
from support import assert_close

IMAGES = (3, 32, 32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = fw.build_model("resnet18", IMAGES, 1000, seed=1), tmp_path_factory.mktemp("weights") / "a.safetensors"
    model(torch.randn(4, *IMAGES))
    save_file(model.state_dict(), path)
    return model.eval(), path


def test_a_local_file_gives_all_but_the_classifier(saved):
    source, path = saved
    model, x = fw.build_model("resnet18", IMAGES, 7, weights=str(path)).eval(), torch.randn(2, *IMAGES)
    assert torch.equal(model[:-1](x), source[:-1](x)) and model(x).shape == (2, 7)


def test_grey_images_count_as_colour_ones_with_equal_channels(saved):
    source, path = saved
    model, x = fw.build_model("resnet18", (1, 32, 32), 7, weights=str(path)).eval(), torch.randn(2, 1, 32, 32)
    assert_close(model[:-1](x), source[:-1](x.expand(-1, 3, -1, -1)), 1e-4)


def test_files_that_do_not_fit_are_refused(saved, tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "old.pth")
    save_file({"a": torch.ones(1)}, tmp_path / "other")
    save_file(load_file(saved[1]) | {"layer1.2.conv1.weight": torch.ones(1)}, tmp_path / "deeper")
    problems = {
        "old.pth": "a pickle, which is never loaded",
        "other": "lacks conv1",
        "deeper": "also has",
        "x": "no file",
    }
    for name, message in problems.items():
        with pytest.raises(ValueError, match=message):
            fw.build_model("resnet18", IMAGES, 7, weights=str(tmp_path / name))
    with pytest.raises(ValueError, match=r"conv1.weight has shape \(64, 3, 7, 7\), not \(64, 2, 7, 7\)"):
        fw.build_model("resnet18", (2, 32, 32), 7, weights=str(saved[1]))
    with pytest.raises(ValueError, match="belong to BatchNorm"):
        fw.build_model("resnet18", IMAGES, 7, weights="imagenet", norm="group")


def test_imagenets_weights_know_a_temple_from_a_flower():
    from huggingface_hub import hf_hub_download

    x = np.stack([load_sample_image(name)[:, 100:527] for name in ("china.jpg", "flower.jpg")])
    try:
        model = fw.build_model("resnet18", (3, 427, 427), 1000, weights="ImageNet", resize=224).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.fc.load_state_dict({"weight": stored["fc.weight"], "bias": stored["fc.bias"]})
    temple, flower = model(fw.Preprocessing.imagenet(x)(x)).topk(3).indices.tolist()
    palace, monastery, stupa, daisy, bee = 698, 663, 832, 985, 309
    assert {palace, monastery, stupa} & set(temple) and {daisy, bee} & set(flower)

import pytest
import torch
import transformers

from objdream.core.models.pretrained import load_model_config

BERT = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    """A small random checkpoint of the real class."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("detector")
    swin = {"model_type": "swin", "embed_dim": 16, "depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [2, 3, 4]}
    bert = {
        "model_type": "bert",
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.GroundingDinoConfig(backbone_config=swin, text_config=bert, num_queries=30, **sizes)
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(folder)
    images = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 256, "longest_edge": 256})
    transformers.GroundingDinoProcessor(images, load_model_config(transformers.AutoTokenizer, BERT)).save_pretrained(
        folder
    )
    return folder

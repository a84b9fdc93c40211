import torch

from rljob_worker.modeling.leaves import check_leaves
from rljob_worker.modeling.loading import attention_argument, load_config, model_class
from rljob_worker.modeling.network import Network


def network_of(folder, head="language", temperature=1.0, dtype=torch.float32, device="cpu"):
    check_leaves(torch.device(device), dtype)
    model = model_class(head).from_pretrained(folder, dtype=dtype, **attention_argument(load_config(folder)))
    return Network(model.eval().to(device), head, temperature)

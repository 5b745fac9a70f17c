"""The parts of core that need its `torch` extra."""

import logging

# transformers imports torchao, at which torch warns of torchao's internals.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))

"""From one policy class to the family that ``"MlpPolicy"``, ``"CnnPolicy"`` and the other names stand for."""

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.policies.encoders import CnnEncoder, CnnLstmEncoder, Encoder, LstmEncoder, MultiInputEncoder
from sb3_marl.policies.entity_encoders import EntityEncoder, EntityLstmEncoder
from sb3_marl.utils.validation import check_subclass

#: The encoder that each policy's name picks.
ENCODERS: dict[str, type[Encoder]] = {
    "MlpPolicy": Encoder,
    "CnnPolicy": CnnEncoder,
    "MultiInputPolicy": MultiInputEncoder,
    "EntityPolicy": EntityEncoder,
    "MlpLstmPolicy": LstmEncoder,
    "CnnLstmPolicy": CnnLstmEncoder,
    "MultiInputLstmPolicy": LstmEncoder,
    "EntityLstmPolicy": EntityLstmEncoder,
}


def policy_variants(policy_class: type[MultiAgentPolicy]) -> dict[str, type]:
    """An algorithm's ``policy_aliases``: this class as ``"MlpPolicy"``, and with each other encoder."""
    check_subclass("policy_class", policy_class, MultiAgentPolicy)
    # SB3 wants a class for each name. Each is kept as an attribute of its parent, so that it has a path to be saved by.
    for name, encoder_class in (ENCODERS | {"MlpPolicy": policy_class.encoder_class}).items():
        if name not in vars(policy_class):
            path = {"__module__": policy_class.__module__, "__qualname__": f"{policy_class.__qualname__}.{name}"}
            setattr(policy_class, name, type(name, (policy_class,), {"encoder_class": encoder_class, **path}))
    return {name: getattr(policy_class, name) for name in ENCODERS}

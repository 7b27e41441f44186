"""FedKNOW (Luopan et al., "FedKNOW: Federated Continual Learning with Signature Task Knowledge
Integration at Edge", ICDE 2023) on the prompt generator. A client keeps a pruned teacher of each
task, and turns every gradient so that it does not oppose distillation from any of them.

It follows MoAFCL's code (bear-zd/MoAFCL), as the Fed-Duet paper says that its row does. A task's
first epoch trains the generator's head, and the others train its body. Teachers are not selected by
dissimilarity, and nothing is projected after a merge. Beside the departures that `_generator.py`
lists:
- Epochs are counted over the whole task. That code counts them within a round, so with the
  protocol's one epoch a round it would never train the body or project.
- Clients load the average, and are scored with it. There a slip keeps them from ever loading it,
  and client 0 stands for all.
- Distillation covers the classes seen so far, and not those of later tasks.
- The generator of the task's start is the teacher in its term. There the two roles are swapped.
- A conflict is tested with the gradient of the step. There it is the first teacher's gradient.
- Teachers run without dropout, and their optimiser starts afresh in each task, as all others do.
- If there are more than `teachers`, the latest are used. There it is the earliest.
"""

from fedduet.federation.settings import About, Between
from fedduet.methods.fedknow.method import FedKNOW, Settings

__all__ = ["ABOUT", "METHOD", "Settings"]

ABOUT = About(
    "FedKNOW",
    features=True,
    batch_dependent=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 1e-2), "softmax": [True, False]},
)
METHOD = FedKNOW

from memkit.model import Failure
from memkit.plugins import Format


class AcmeBackend:
    name = "acme"
    module = "acme"
    contract = 1
    formats = (
        Format(
            name="acme-pool",
            sample="AcmeError: pool exhausted on card 1: wanted 2.5 GiB, 7 GiB in use of 8 GiB",
            keywords="pool exhausted",
            pattern=r"pool exhausted on card {index}",
            details=[r"wanted {requested}", r"{allocated} in use of {total}"],
            facts=Failure(framework="acme", memory="device"),
        ),
    )


backend = AcmeBackend()

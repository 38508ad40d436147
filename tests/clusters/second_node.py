"""`ray start --address`, without Ray's way of finding its own address, which asks the internet."""

import os
import sys

SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

if __name__ == "__main__":
    os.environ[SWITCH] = "1"  # at 0, it refuses to join
    from ray._private import services
    from ray.scripts import scripts

    os.environ[SWITCH] = "0"
    address = sys.argv[sys.argv.index("--node-ip-address") + 1]
    services.node_ip_address_from_perspective = lambda *_, **__: address
    scripts.main()

"""How tests start real ranks, on loopback."""

from pathlib import Path

_ON_LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", *_ON_LOOPBACK]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}


def forking_torchrun(ranks):
    """For a test of what ranks do, and not of how they start. No rank imports PyTorch again."""
    program = Path(__file__).with_name("torchrun.py")
    return [program, f"--nproc-per-node={ranks}", "--run-path", "--start-method=fork", *_ON_LOOPBACK]

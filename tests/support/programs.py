"""Real agents and tools in a user's home, where their installers put them, and the services they call."""

import sys
from pathlib import Path

import pytest

from support import CACHE, internet, remote, vendors
from support.users import PATH

DOWNLOADS = CACHE / "programs"
NVM = ".nvm/versions/node/v20.0.0"
ELSEWHERE = "elsewhere.test"  # no profile has it
GATEWAY = "intranet.test"  # a company's, on a private address

_NAMES = f"""
    api.anthropic.com platform.claude.com claude.ai api.openai.com auth.openai.com chatgpt.com
    generativelanguage.googleapis.com api.github.com github.com pypi.org files.pythonhosted.org
    registry.npmjs.org {ELSEWHERE} bedrock-runtime.eu-west-1.amazonaws.com aiplatform.googleapis.com
    acme.services.ai.azure.com
""".split()


@pytest.fixture(scope="module", name="services")
def services_fixture(installed):
    """`support.vendors` on the test internet, where the host finds it under the vendors' real names."""
    hosts = Path("/etc/hosts")
    before = hosts.read_text()
    trusted = "/usr/local/share/ca-certificates/test-vendors.crt"
    certified = ",DNS:".join([*_NAMES, GATEWAY])
    with remote.Remote() as net:
        try:
            net._certificate()
            net.sh(
                f"""openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \\
                    -subj /CN=vendors -keyout vendors.key -out vendors.pem -CA {internet.CA} -CAkey ca.key \\
                    -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{certified}
                cp {internet.CA} {trusted}; update-ca-certificates; touch script.sh"""
            )
            hosts.write_text(before + "".join(f"{internet.WEB} {name}\n" for name in _NAMES))
            net.serve(443, sys.executable, "-I", vendors.__file__, "0.0.0.0", DOWNLOADS)
            yield net
        finally:
            hosts.write_text(before)
            net.sh(f"rm -f {trusted}; update-ca-certificates --fresh")


def path_of(user):
    """The PATH that the installers leave."""
    return {"PATH": f"{user.home}/.local/bin:{user.home}/{NVM}/bin:{PATH}"}


def install_node(user):
    """Node.js and its global packages live in nvm's folder."""
    user.sh(f"mkdir -p {NVM}/bin {NVM}/lib && cp $(realpath /usr/bin/node) {NVM}/bin/node")


def install(user, name):
    if name == "uv":
        user.sh(f"mkdir -p .local/bin && cp {DOWNLOADS}/uv/bin/uv .local/bin")
    elif name == "aider":
        tool = ".local/share/uv/tools/aider-chat"
        user.sh(
            f"""set -e; mkdir -p .local/bin .local/share/uv/tools; cp -a {DOWNLOADS}/aider {tool}
            sed -i "1s|.*|#!$HOME/{tool}/bin/python|" {tool}/bin/aider; ln -s ~/{tool}/bin/aider .local/bin"""
        )
    else:
        install_node(user)
        user.sh(f"cp -a {DOWNLOADS}/{name}/. {NVM}")
        if name in ("pi", "qwen") and int(user.sh("node -p 'parseInt(process.versions.node)'").stdout) < 22:
            if not (DOWNLOADS / "node22").exists():
                pytest.skip(f"{name} needs Node.js 22")
            user.sh(f"cd {DOWNLOADS}/node22; cp bin/node ~/{NVM}/bin; cp -a lib/*.so* ~/{NVM}/lib")

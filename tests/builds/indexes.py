"""Writes the indexes of the mirror in DIR, and its npm packages.

usage: indexes.py DIR URL
"""

import base64
import hashlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

# Between them: a dependency, a program that is not executable in its archive, and an install script.
NPM_PACKAGES: list[tuple[dict[str, object], dict[str, str]]] = [
    (
        {"name": "sample-pad", "version": "1.2.0"},
        {"index.js": "module.exports = (text) => `[ ${text} ]`;\n"},
    ),
    (
        {
            "name": "sample-greet",
            "version": "2.0.1",
            "dependencies": {"sample-pad": "^1.0.0"},
            "bin": {"greet": "cli.js"},
            "scripts": {"postinstall": "id -un > installed-by"},
        },
        {
            "index.js": "module.exports = (who) => require('sample-pad')(`hello ${who}`);\n",
            "cli.js": "#!/usr/bin/env node\nconsole.log(require('.')(process.argv[2]));\n",
        },
    ),
]


def index_debs(folder: Path) -> None:
    stanzas = []
    for path in sorted(folder.glob("*.deb")):
        # apt writes a version's epoch as %3a, which a server would decode.
        deb = path.rename(folder / path.name.replace("%", "_"))
        fields = subprocess.check_output(["dpkg-deb", "--field", deb], text=True)
        data = deb.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        stanzas.append(
            f"{fields}Filename: ./{deb.name}\nSize: {len(data)}\nSHA256: {digest}\n"
        )
    (folder / "Packages").write_text("\n".join(stanzas))


def index_python_packages(mirror: Path) -> None:
    for file in (mirror / "files").iterdir():
        project = mirror / "pypi" / file.name.split("-")[0].replace("_", "-")
        project.mkdir(parents=True)
        link = f'<a href="/files/{file.name}">{file.name}</a>'
        (project / "index.html").write_text(f"<!DOCTYPE html>\n{link}\n")


def pack(files: dict[str, str]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def publish_npm_packages(folder: Path, url: str) -> None:
    folder.mkdir()
    for manifest, files in NPM_PACKAGES:
        name, version = manifest["name"], manifest["version"]
        tarball = pack({"package.json": json.dumps(manifest), **files})
        (folder / f"{name}-{version}.tgz").write_bytes(tarball)
        digest = base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        dist = {
            "tarball": f"{url}/{name}-{version}.tgz",
            "integrity": f"sha512-{digest}",
        }
        document = {
            "name": name,
            "dist-tags": {"latest": version},
            "versions": {version: {**manifest, "dist": dist}},
        }
        (folder / str(name)).write_text(json.dumps(document))


if __name__ == "__main__":
    top = Path(sys.argv[1])
    index_debs(top / "debian")
    index_python_packages(top)
    publish_npm_packages(top / "npm", f"{sys.argv[2]}/npm")

"""An image with only bash and BusyBox. A build copies its base, which takes the emulated host long for the default one."""

import re
import shutil
import subprocess
import tarfile

APPLETS = "sh cat head id pidof seq sleep tee touch wc"


def write_small_image(path):
    bash = shutil.which("bash")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", bash], text=True))
    programs = {"bin/bash": bash, "bin/busybox": shutil.which("busybox")}
    path.parent.mkdir()
    with tarfile.open(path, "w", dereference=True) as tar:
        for name, source in (programs | {it: it for it in libraries}).items():
            tar.add(source, name)
        for applet in APPLETS.split():
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)

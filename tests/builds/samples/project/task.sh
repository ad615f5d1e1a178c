#!/bin/sh -e
git apply fix.patch
exec python3 -m pytest -q --tb=line -p no:cacheprovider --junitxml=junit.xml "$@"

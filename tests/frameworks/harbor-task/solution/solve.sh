#!/bin/bash
uniq -c "$WORDS" | sort -rn | awk 'NR == 1 { print $2 }' >answer.txt

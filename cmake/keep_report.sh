#!/bin/sh
# Runs a command that compiles a kernel, and keeps what ptxas reports beside the object, for scripts/check_kernels.py.
for word; do
  [ "$before" = -o ] && report=$word.ptxas
  before=$word
done
"$@" 2>"$report"
status=$?
grep -Ev '^ptxas info +: ([0-9]+ bytes|Compil|Function prop|Used)|^ +[0-9]+ bytes stack frame' "$report" >&2
exit $status

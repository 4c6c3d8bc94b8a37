# shellcheck shell=bash
# Source this first. On -h or --help, it prints the script's opening comment and exits.
if [[ " $* " =~ \ (-h|--help)\  ]]; then
    sed -n '2,/^set/s/^# \?//p' "$0"
    exit
fi

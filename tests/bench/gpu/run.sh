#!/bin/sh
# Checks the GPU kernels, generates a synthetic model and times four ways to run it.
#
#     run.sh [--small] [--budget SIZE] [--threads N] [--rounds N] [--work FOLDER]
#
# The 7B shape needs 9 GB of disk in the work folder and as much RAM. --small only shows that everything runs.
set -eu
export LC_ALL=C

here=$(cd "$(dirname "$0")" && pwd)
preset=7b budget='' threads=0 rounds=3 tokens=64 work=$PWD/gpu-bench-work

fail() {
    echo "run.sh: $1" >&2
    exit 1
}

while [ $# -gt 0 ]; do
    case $1 in
    --small) preset=small rounds=1 tokens=4 ;;
    --budget) budget=${2:?--budget needs a size} && shift ;;
    --threads) threads=${2:?--threads needs a number} && shift ;;
    --rounds) rounds=${2:?--rounds needs a number} && shift ;;
    --work) work=${2:?--work needs a folder} && shift ;;
    *) fail "usage: run.sh [--small] [--budget SIZE] [--threads N] [--rounds N] [--work FOLDER]" ;;
    esac
    shift
done
[ "$rounds" -gt 0 ] || fail "--rounds needs a positive number"

if [ $preset = small ]; then
    # So small a model is never worth splitting.
    export HEARTH_PLACEMENT=fill
    budget=${budget:-9M}
fi
budget=${budget:-2.5G}
export LD_LIBRARY_PATH="$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

"$here/hearth" doctor || fail "the kernel checks did not pass"
"$here/hearth" synth "$work" --preset $preset
: >"$work/speeds"

# measure NAME TWIN N_GPU_LAYERS BUDGET: an empty budget means all the memory that is free.
measure() {
    log=$work/$1.log
    if ! speed=$(HEARTH_VRAM_BUDGET=$4 "$here/timer" "$work/synthetic.$2.gguf" "$3" "$threads" $tokens 2>"$log"); then
        cat "$log" >&2
        fail "the $1 run failed"
    fi
    # The library falls back to the CPU rather than fail, which would make the figure a false one.
    [ "$3" = 0 ] || grep -q '^placement: [0-9]* of [0-9]* layers' "$log" || fail "the $1 run used no GPU; see $log"
    echo "$1 $speed" >>"$work/speeds"
}

# The runs take turns, so that a drift in the machine's speed touches all alike.
for round in $(seq "$rounds"); do
    echo "round $round of $rounds" >&2
    measure cpu powerinfer 0 ''
    measure gpu powerinfer 999 ''
    measure offload dense 999 "$budget"
    measure hybrid powerinfer 999 "$budget"
done

echo
echo "What each run placed on the GPU (whole logs: $work/*.log)"
for name in hybrid offload gpu; do
    grep '^placement: [0-9]' "$work/$name.log" | sed "s/^/  $name: /"
done
echo
echo "Generation on the synthetic $preset model, best of $rounds, in tokens/s"
[ -z "${HEARTH_TEST_DRIVER_STATS:-}" ] || echo "The device is emulated: these figures mean nothing."
awk -v budget="$budget" '
    $2 > best[$1] { best[$1] = $2 }
    END {
        printf "  %-44s %9.2f\n", "hybrid within " budget, best["hybrid"]
        printf "  %-44s %9.2f\n", "layer offload of the dense twin within " budget, best["offload"]
        printf "  %-44s %9.2f\n", "GPU with all its free memory", best["gpu"]
        printf "  %-44s %9.2f\n", "CPU alone", best["cpu"]
        printf "Hybrid runs at %.2fx layer offload; the goal is 3x.\n", best["hybrid"] / best["offload"]
    }' "$work/speeds"

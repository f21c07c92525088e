# For /etc/profile.d: every Python process of a login starts gpumemd's agent. The user's PYTHONPATH stays after ours.
# This is sourced, by sh, bash or zsh, perhaps with `set -eu`. It starts no program and prints nothing.
_gpumemd_boot=${GPUMEMD_AGENT_DIR:-/opt/gpumemd/agent}/gpumemd/agent/boot
if [ "${GPUMEMD_INJECT-}" != false ] && [ -r "$_gpumemd_boot/sitecustomize.py" ]; then
    case ":${PYTHONPATH-}:" in
        *":$_gpumemd_boot:"*) ;;
        # A colon with nothing after it would add the working directory.
        *) export PYTHONPATH="$_gpumemd_boot${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
fi
unset _gpumemd_boot

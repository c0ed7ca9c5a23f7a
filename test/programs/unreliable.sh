#!/bin/sh
# Starts a child and a daemon, notes every process, and then does as its task says.
sleep 600 &
echo $$ $PPID $! >>"$PIDS"
(setsid sleep 600 & echo $! >>"$PIDS")
ask() {
    curl --silent --fail --output /dev/null "$OPENAI_BASE_URL/responses" \
        --header "Authorization: Bearer $OPENAI_API_KEY" --data '{"input": "Go."}'
}
case $ACTPRM_TASK in
crash-early*) echo "no luck with $LEAKED" >&2; exit 3 ;;
crash*) ask; echo 1; echo "no luck" >&2; exit 3 ;;
hang*) ask; echo "stuck" >&2; trap "" INT; sleep 600 ;;
mute*) ask; echo "done" ;;
*) ask; ask; echo "a log line"; echo '{"reward": 0.5, "success": true}'; echo ;;
esac

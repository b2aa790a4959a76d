# Sourced, with $cache set: prepares Wine.
export WINEPREFIX="$cache/wine" WINEDEBUG=-all
[ -d "$WINEPREFIX" ] || wine wineboot --init
# Rust's standard library takes its random numbers from a DLL that Wine 8 lacks.
random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
[ -f "$random" ] || x86_64-w64-mingw32-gcc -shared -Wall -Werror tests/cross/wine_random.c -ladvapi32 -o "$random"

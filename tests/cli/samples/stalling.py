"""An import that never ends and, as some libraries' do, swallows a KeyboardInterrupt."""

import contextlib
import time

while True:
    with contextlib.suppress(BaseException):
        print("importing", flush=True)
        time.sleep(60)

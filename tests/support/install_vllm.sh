#!/usr/bin/env bash
# Usage: install_vllm.sh NEW_FOLDER
# A real vLLM 0.30.0 for tests on a CPU with AVX2, from its makers' source package on PyPI. Python 3.11, g++ 12; 1.9 GB.
# Its Python is unchanged. Its C++ is trimmed to dense models with heads 32 or 64 wide, so it is no peer for speed.
set -euo pipefail
mkdir "$1" && cd "$1"
root=$PWD python=$PWD/v/bin/python
python3 -m venv v
v/bin/pip install -q --no-compile torch==2.13.0 uv 'setuptools>=78,<81' setuptools-scm setuptools-rust wheel packaging regex numpy
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.30.0 \
  v/bin/pip download -q --no-deps --no-binary vllm --no-build-isolation vllm==0.30.0
tar xzf vllm-0.30.0.tar.gz
echo torch==2.13.0 > pinned.txt && echo triton > excluded.txt
SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt v/bin/uv pip install -q --python "$python" -c pinned.txt \
  --excludes excluded.txt -r vllm-0.30.0/requirements/common.txt numba==0.65.0
echo "$root/vllm-0.30.0" > v/lib/python3.11/site-packages/vllm.pth

# Its own build wants a newer compiler and downloads oneDNN. Without oneDNN it uses torch's products.
cd vllm-0.30.0 && mkdir obj
torch=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
sed -i '524s/.*/#if 0/; 525,526s/.*//' csrc/cpu/torch_bindings.cpp
sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [32, 64]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' csrc/cpu/generate_cpu_attn_dispatch.py
(cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py)
printf '#include "cpu/%s.cpp"\n' cpu_attn utils > obj/one.cpp
printf '#include "cpu/%s.cpp"\n' activation layernorm pos_encoding torch_bindings > obj/two.cpp
printf '%s\n' one two | xargs -P2 -I{} g++ -std=gnu++20 -Og -fPIC -fopenmp -mavx2 -mf16c -w -DVLLM_CPU_EXTENSION \
  -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C_AVX2 -DPy_LIMITED_API=3 -Icsrc -I"$torch/include" \
  -I"$torch/include/torch/csrc/api/include" -I"$headers" -c obj/{}.cpp -o obj/{}.o
link() { g++ -shared -fopenmp obj/*.o "$@" -L"$torch/lib" -Wl,-rpath,"$torch/lib" -ltorch -ltorch_cpu -lc10 -o vllm/_C_AVX2.abi3.so; }
link
# The kernels that were left out abort if called.
{ echo 'void abort(void);'; ldd -r vllm/_C_AVX2.abi3.so 2>&1 | awk '/undefined symbol: _Z/{print "void "$3"(void){abort();}"}' | sort -u; } > obj/absent.c
gcc -fPIC -c obj/absent.c -o obj/absent.lo && link obj/absent.lo
# With AVX-512, vLLM loads these names. Loading registers the kernels, even though the import then fails.
ln -s _C_AVX2.abi3.so vllm/_C_AVX512.abi3.so && ln -s _C_AVX2.abi3.so vllm/_C.abi3.so
echo "$python -m vllm.entrypoints.cli.main serve ..."

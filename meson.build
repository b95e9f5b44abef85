project(
  'ember',
  version: '0.6.0',
  meson_version: '>=1.2',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

# This precedes the search for compilers, whose failure would say nothing of the cause.
if host_machine.system() in ['windows', 'cygwin']
  error(
    'ember does not run on Windows itself. Install it in WSL, the Windows Subsystem for Linux: ' +
    'run `wsl --install`, and then pip in that Linux',
  )
endif
add_languages('c', 'cython', native: false)

py = import('python').find_installation(pure: false)
fs = import('fs')
cc = meson.get_compiler('c')
wants_openmp = get_option('openmp').require(
  host_machine.system() != 'darwin',
  error_message: 'on macOS a second libomp aborts beside torch\'s, so ember starts its own threads',
)
openmp = dependency('openmp', language: 'c', required: wants_openmp)
libm = cc.find_library('m', required: false)

add_project_arguments(
  '-I', meson.project_source_root(),
  '-X', 'language_level=3,boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False',
  language: 'cython',
)
# The compiler may not fuse or reorder float arithmetic: every level must give the same bits.
add_project_arguments('-ffp-contract=off', '-fno-fast-math', '-fno-math-errno', language: 'c')

detection = []
levels = {'portable': [], 'neon': ['-march=armv8.2-a+dotprod']}
if host_machine.cpu_family() == 'x86_64'
  # GCC's scheduler bunches a tile's prefetches, which slows Q5_K and Q6_K decoding by an eighth.
  in_written_order = cc.get_supported_arguments('-fno-tree-ter', '-fno-schedule-insns2')
  avx2 = ['-march=x86-64', '-mavx2', '-mfma', '-mf16c', in_written_order]
  avx512 = ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni']
  avxvnni = []  # Its two instructions are written as assembly.
  if get_option('emulate_avx512')
    detection = ['-DEMULATE_AVX512']
    avx512 = detection + ['-O1', '-Wno-psabi']
    avxvnni = avx512
  endif
  levels = {'portable': ['-march=x86-64'], 'avx2': avx2, 'avx512': avx2 + avx512}
  # Assemblers from before 2021 lack them.
  if cc.compiles('void f(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }', name: 'AVX-VNNI')
    levels += {'avxvnni': avx2 + avxvnni}
    detection += ['-DBUILT_WITH_AVXVNNI']
  endif
endif

headers = include_directories('ember')
package = py.get_install_dir() / 'ember'

py.extension_module(
  '_cpu', 'ember/_cpu.pyx',
  c_args: detection, include_directories: headers, dependencies: openmp, subdir: 'ember', install: true,
)

foreach name : ['_copies', '_faults', '_features', '_launch', '_strings', '_summary']
  py.extension_module(
    name, 'ember' / name + '.pyx',
    include_directories: headers, dependencies: libm, subdir: 'ember', install: true,
  )
endforeach

# The slowest to compile comes first, so that the others fill the cores beside it.
foreach source : [
  '_q8', '_floats', '_attention', '_kernels', '_rows', '_backward', '_experts', '_recurrent',
  '_probabilities', '_sampler',
]
  foreach level, flags : levels
    if level == 'avxvnni' and source not in ['_q8', '_experts']
      continue  # ember/levels.py takes avx2's.
    endif
    name = source + '_' + level
    py.extension_module(
      name, 'ember' / source + '.pyx',
      c_args: flags + ['-DLEVEL_HEADER="simd/@0@.h"'.format(level)],
      cython_args: ['--module-name', 'ember.' + name],
      include_directories: headers,
      dependencies: source == '_kernels' ? [openmp, libm] : libm,
      subdir: 'ember',
      install: true,
    )
    fs.copyfile('ember' / source + '.pyi', name + '.pyi', install: true, install_dir: package)
  endforeach
endforeach

py.install_sources(
  'ember/__init__.py', 'ember/__main__.py', 'ember/copies.py', 'ember/errors.py', 'ember/extras.py',
  'ember/harness.py', 'ember/intervals.py', 'ember/lazy.py', 'ember/levels.py',
  'ember/readings.py', 'ember/row_tokens.py', 'ember/torch.py', 'ember/version.py',
  'ember/py.typed', 'ember/_cpu.pyi', 'ember/_strings.pyi', 'ember/_summary.pyi',
  'ember/_kernels.pyi', 'ember/_launch.pyi', 'ember/_features.pyi', 'ember/_faults.pyi',
  'ember/_copies.pyi',
  subdir: 'ember',
)
# The GPU's kernels are compiled from source when they are first used.
py.install_sources(
  'ember/simd/formulas.h', 'ember/simd/slopes.h', 'ember/simd/clipped_swiglu.h',
  'ember/simd/coded.h',
  subdir: 'ember/simd',
)
foreach folder : [
  'api', 'audit', 'backends', 'cli', 'convert', 'display', 'experiments', 'formats', 'media',
  'models', 'plan', 'records', 'research', 'runtime', 'text',
]
  install_subdir('ember' / folder, install_dir: package, exclude_directories: ['__pycache__'])
endforeach

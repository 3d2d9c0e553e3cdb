site_name: dunnock
site_dir: build/site
strict: true
exclude_docs: "*.py"
validation:
  # Some links lead to the examples, outside the site. A test follows every link.
  links: { not_found: info, anchors: warn }
  nav: { omitted_files: warn }
nav:
  - Tutorial: index.md
  - coming-from.md
  - jax.md
  - Building and training:
      [models.md, training.md, tensors.md, sequences.md, attention.md, images.md, audio.md, curvature.md, control.md]
  - Tables: [tables.md, scikit-learn.md]
  - Models in and out: [pytorch.md, onnx.md, kann-and-caffe.md, c.md, web.md, int8-and-bfloat16.md]
  - Machines: [platforms.md, mpi.md, gpu.md]
  - Reference: [api.md, guarantees.md, examples.md, performance.md, architecture.md, compiler.md]

# A job's settings and code are in its output's path, so Snakemake need not track them again.
rerun-triggers: [mtime]
# One method that fails does not stop the others.
keep-going: true

# Snakemake writes to the user's cache before it reads the Snakefile, so only a profile can give it
# another place where the home folder is read-only.
__use_yte__: true
__definitions__:
  - |
    import os, tempfile, platformdirs
    try:
        cache = platformdirs.user_cache_dir("snakemake", ensure_exists=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError:
        os.environ["XDG_CACHE_HOME"] = os.path.abspath(".snakemake/cache")

// These files are CommonJS, because `import` would not find the SDK through NODE_PATH.
const assert = require('node:assert/strict')
const dns = require('node:dns')
const { setTimeout: sleep } = require('node:timers/promises')
const { Sandbox } = require('e2b')

assert.match(process.env.E2B_DOMAIN ?? '', /^cinderbox\.localhost:/, 'run this through scripts/test-clients')

// The wildcard DNS record, since not every system resolves `*.localhost`.
const { lookup } = dns
dns.lookup = (host, ...rest) => lookup(host.endsWith('.cinderbox.localhost') ? '127.0.0.1' : host, ...rest)

/** A sandbox that ends with the test `t`. */
async function create(t, ...options) {
  const box = await Sandbox.create(...options)
  t.after(() => box.kill())
  return box
}

async function stdout(box, command, options) {
  return (await box.commands.run(command, options)).stdout
}

async function until(condition) {
  const deadline = Date.now() + 60_000
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `never true: ${condition}`)
    await sleep(100)
  }
}

module.exports = { create, stdout, until }

// These files are CommonJS, because `import` would not find the SDK through NODE_PATH.
const assert = require('node:assert/strict')
const { setTimeout: sleep } = require('node:timers/promises')
const { Sandbox } = require('e2b')

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.match(process.env[name] ?? '', /^http:\/\/127\.0\.0\.1:/, 'run this through scripts/test-clients')
}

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

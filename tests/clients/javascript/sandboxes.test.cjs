const assert = require('node:assert/strict')
const { randomUUID } = require('node:crypto')
const { test } = require('node:test')
const { ALL_TRAFFIC, AuthenticationError, Sandbox, SandboxNotFoundError, Volume } = require('e2b')
const { create, stdout, until } = require('./common.cjs')

test('sandboxes are described, listed in pages, and ended by a kill or a timeout', async (t) => {
  const metadata = { 'a key&=': `${randomUUID()} 100%&=+ü` }
  const [first, second] = [await create(t, { metadata }), await create(t, 'base', { metadata })]
  const info = await first.getInfo()
  assert.deepEqual([info.templateId, info.state, info.metadata], ['base', 'running', metadata])
  assert.ok(Math.abs(info.endAt - info.startedAt - 300_000) <= 5000)
  assert.equal(first.sandboxDomain, process.env.E2B_DOMAIN)
  assert.equal((await first.getMetrics())[0].cpuCount, 1)
  const [paginator, pages] = [Sandbox.list({ query: { metadata }, limit: 1 }), []]
  while (paginator.hasNext) pages.push((await paginator.nextItems()).map((it) => it.sandboxId))
  assert.deepEqual(pages, [[second.sandboxId], [first.sandboxId]])

  assert.deepEqual([await first.isRunning(), await first.kill()], [true, true])
  assert.deepEqual([await first.isRunning(), await first.kill()], [false, false])
  await assert.rejects(Sandbox.connect(first.sandboxId), SandboxNotFoundError)
  await second.setTimeout(1000)
  await until(async () => !(await second.isRunning()))
})

test('a sandbox is paused, resumed, saved and forked', async (t) => {
  const box = await create(t)
  await box.files.write('note', 'saved')
  assert.deepEqual([await box.pause(), await box.pause(), await box.isRunning()], [true, false, false])
  assert.equal((await box.getInfo()).state, 'paused')
  await box.connect()
  const { snapshotId } = await box.createSnapshot()
  t.after(() => Sandbox.deleteSnapshot(snapshotId))
  await box.files.write('note', 'forked')
  const [fork] = await box.fork()
  t.after(() => fork.kill())
  const restored = await create(t, snapshotId)
  assert.deepEqual([await restored.files.read('note'), await fork.files.read('note')], ['saved', 'forked'])
  const saved = await box.listSnapshots().nextItems()
  assert.deepEqual(saved.map((it) => it.snapshotId), [snapshotId])
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
})

test("network rules hold within the operator's policy", async (t) => {
  const { ALLOWED_SITES, BARRED_SITE } = process.env
  const script = `for s in ${ALLOWED_SITES} ${BARRED_SITE}; do [ "$(curl -s http://$s)" = hello ] && echo $s; done | xargs`
  const box = await create(t, { network: { allowOut: ['host.cinderbox.internal'], denyOut: [ALL_TRAFFIC] } })
  assert.equal(await stdout(box, script), `${ALLOWED_SITES}\n`)
  await box.updateNetwork({ allowInternetAccess: false })
  assert.equal(await stdout(box, script), '\n')
})

test('a wrong key is refused, and what is not covered says so', async (t) => {
  const [box, wrong] = [await create(t), { apiKey: `e2b_${'0'.repeat(40)}` }]
  await assert.rejects(Sandbox.create(wrong), AuthenticationError)
  await assert.rejects(Sandbox.kill(box.sandboxId, wrong), AuthenticationError)
  await assert.rejects(Volume.create('volume'), /not supported/)
  await assert.rejects(Sandbox.create({ network: { denyOut: ['127.0.0.2'] } }), /not supported/)
})
